- hosts: web
  gather_facts: false
  tasks:
    - name: blue
      copy: { dest: /etc/colour, content: "blue\n" }
    - name: green
      lineinfile: { path: /etc/colour, regexp: ^(blue|green), line: green }
