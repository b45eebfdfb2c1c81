vips:
  - address: 10.0.0.10
