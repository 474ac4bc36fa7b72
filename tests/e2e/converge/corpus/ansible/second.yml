- hosts: web
  gather_facts: false
  tasks:
    - name: user
      command: useradd app
