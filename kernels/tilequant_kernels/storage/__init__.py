"""What the back ends' packed matrices have in common."""
