- hosts: web
  gather_facts: false
  tasks:
    - name: package
      apt: { name: memcached }
    - name: config
      shell: grep -qx -- '-c 99' /etc/memcached.conf || echo '-c 99' >>/etc/memcached.conf
      notify: restart
  handlers:
    - name: restart
      service: { name: memcached, state: restarted }
