"""Newton's method on w, for the linear kernel on many more rows than columns."""
