- hosts: web
  gather_facts: false
  tasks:
    - name: download
      get_url: { url: "https://downloads.example/app.txt", dest: /tmp/app.txt }
    - name: install
      command: { cmd: cp /tmp/app.txt /opt/app, creates: /opt/app }
    - name: cleanup
      file: { path: /tmp/app.txt, state: absent }
