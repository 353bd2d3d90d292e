"""What it means to train, judge and serve a model. Each kind's folder has its own objective."""
