- hosts: "{{ target | default('web-servers') }}"
  gather_facts: false
  tasks:
    - setup: { gather_subset: [ "!all" ] }
    - name: role
      include_role: { name: app, public: true }
    - name: check
      block:
        - fail:
      rescue:
        - set_fact: { words: "{{ words | default([]) + [word] }}" }
    - name: look
      stat: { path: /last }
      register: last
    - when: not last.stat.exists
      block:
        - shell: echo >>/first
        - shell: echo >>/last
  post_tasks:
    # This task is the playbook's only fault. The line that it appends shows what the earlier tasks have done.
    - name: check
      shell: echo $(cat /etc/app.conf /etc/handled) {{ words | join }} >>/etc/log
      register: fault
    - name: follower
      shell: echo >>/follower
      when: fault.changed
