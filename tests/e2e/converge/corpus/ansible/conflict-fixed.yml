- hosts: web
  gather_facts: false
  tasks:
    - name: blue
      copy: { dest: /etc/colour, content: "blue\n", force: false }
    - name: green
      lineinfile: { path: /etc/colour, regexp: ^(blue|green), line: green }
