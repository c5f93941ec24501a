failure-threshold: style
ignored:
  # Ubuntu removes superseded package versions, so a pinned one would break the build within weeks.
  - DL3008
