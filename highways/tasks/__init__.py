"""Problems and data sets. Each is a `Task`: a way to draw an example, a loss, a success test and a baseline."""
