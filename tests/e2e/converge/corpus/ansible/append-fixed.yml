- hosts: web
  gather_facts: false
  vars:
    folder: /etc/app
  tasks:
    - name: folder
      file: { path: "{{ folder }}", state: directory }
    - name: path
      lineinfile: { path: "{{ folder }}/env", line: PATH=/opt/app, create: true }
