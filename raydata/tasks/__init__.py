"""What it means to train, score and serve a model.

A `LearningTask` has the loss, the metrics and the columns of predictions, and knows no kind of
data. Each kind's `view.py` has an `Objective`, which shows the kind's batches to a task.
"""
