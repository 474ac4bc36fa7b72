version: 5
hierarchy:
  - { name: all, path: common.yaml }
