- hosts: web
  gather_facts: false
  vars:
    directory: /etc/app
  tasks:
    - name: directory
      file: { path: "{{ directory }}", state: directory }
    - name: path
      lineinfile: { path: "{{ directory }}/env", line: PATH=/opt/app, create: true }
