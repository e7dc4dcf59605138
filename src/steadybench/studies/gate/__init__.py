"""`bench gate`: a candidate against a baseline, measured now."""
