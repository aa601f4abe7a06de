"""What kernel values are: one interface over dense rows, sparse rows and external values."""
