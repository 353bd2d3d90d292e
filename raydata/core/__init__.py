"""What every data kind shares: configs, storage, the store, order and the loader."""
