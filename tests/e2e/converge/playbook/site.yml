- hosts: web
  gather_subset: [ "!all" ]
  roles: [ app ]
  tasks:
    - name: check
      block:
        - fail:
      rescue:
        - set_fact: { word: rescued }
  post_tasks:
    # The one fault, which shows what the rest has done.
    - name: check
      shell: echo $(cat /etc/app.conf /etc/handled) {{ word }} >>/etc/log
