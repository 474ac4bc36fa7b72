# Not idempotent: each run adds a line.
- hosts: all
  gather_facts: false
  tasks:
    - name: append
      shell: echo line >>/etc/appended
