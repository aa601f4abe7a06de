"""The pair update and the rules that choose pairs."""
