- hosts: web
  gather_facts: false
  tasks:
    - name: look
      command: id app
      register: known
      failed_when: false
    - name: user
      command: useradd app
      when: known.rc != 0
