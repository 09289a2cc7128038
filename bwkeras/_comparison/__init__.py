"""`compare` for Keras models: training the copies. The grid and the verdict are shared."""
