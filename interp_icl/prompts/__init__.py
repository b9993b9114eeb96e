"""Model inputs that know their own structure: roles, targets, masks and positions."""
