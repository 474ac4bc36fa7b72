Exec { path => '/usr/bin:/usr/sbin' }
exec { 'download': command => 'curl -sSfo /tmp/app.txt https://downloads.example/app.txt', creates => '/tmp/app.txt' }
-> exec { 'install': command => 'cp /tmp/app.txt /opt/app', creates => '/opt/app' }
-> file { '/tmp/app.txt': ensure => absent }
