# The root keys alone. A file that lists it chooses the groups itself, and gets the default of any that it leaves out.
defaults:
  - _root_
