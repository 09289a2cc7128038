"""The default layer beside Keras's default batch norm, in `fit`, with nothing tuned."""
