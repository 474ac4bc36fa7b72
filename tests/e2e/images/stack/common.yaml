services:
  redis:
    image: redis:8
    environment: [COLOUR=red]
