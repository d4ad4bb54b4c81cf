"""What a graph is: its nodes, their types, and what each call reads and writes."""
