"""Every private name of torch's that we use. One that torch drops stops only its own feature."""
