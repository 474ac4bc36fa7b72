Exec { path => '/usr/bin:/usr/sbin' }
exec { 'directory': command => 'mkdir /etc/app', creates => '/etc/app' }
file { '/etc/app/conf': content => "port=80\n" }
