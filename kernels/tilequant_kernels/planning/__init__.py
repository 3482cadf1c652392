"""Problems and plans: the input and the output of each back end's planner."""
