- hosts: web
  gather_facts: false
  vars:
    directory: /etc/app
  tasks:
    - name: directory
      file: { path: "{{ directory }}", state: directory }
    - name: path
      shell: echo PATH=/opt/app >>{{ directory }}/env
