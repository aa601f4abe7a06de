"""The dual problem, its five formulations and its optimality conditions."""
