- hosts: web
  gather_facts: false
  vars:
    folder: /etc/app
  tasks:
    - name: folder
      file: { path: "{{ folder }}", state: directory }
    - name: path
      shell: echo PATH=/opt/app >>{{ folder }}/env
