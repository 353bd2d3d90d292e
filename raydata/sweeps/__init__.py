"""Search, train, gate and promote, for every data kind."""
