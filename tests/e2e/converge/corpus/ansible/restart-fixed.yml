- hosts: web
  gather_facts: false
  tasks:
    - name: package
      apt: { name: memcached }
    - name: config
      lineinfile: { path: /etc/memcached.conf, line: -c 99 }
      notify: restart
  handlers:
    - name: restart
      service: { name: memcached, state: restarted }
