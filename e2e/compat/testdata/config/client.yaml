role: client
peers: [masters.example.com, "fd00::11"]
vips:
  - address: 10.0.0.10/32
    services: [{port: 6443}, {port: 9345}]
