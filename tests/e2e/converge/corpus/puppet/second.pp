Exec { path => '/usr/bin:/usr/sbin' }
exec { 'user': command => 'useradd app' }
-> file { '/srv/app': ensure => directory, owner => 'app' }
