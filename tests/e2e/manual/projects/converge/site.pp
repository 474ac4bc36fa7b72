# Not idempotent: each run adds a line.
exec { 'append': command => '/bin/sh -c "echo line >>/etc/appended"' }
