Exec { path => '/usr/bin:/usr/sbin' }
exec { 'config': command => 'echo port=80 >/etc/app.conf' }
