"""What each operator means, a family a file. See docs/adding-an-operator.md."""
