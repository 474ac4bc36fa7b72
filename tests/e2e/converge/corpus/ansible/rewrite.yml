- hosts: web
  gather_facts: false
  tasks:
    - name: config
      shell: echo port=80 >/etc/app.conf
      changed_when: false
