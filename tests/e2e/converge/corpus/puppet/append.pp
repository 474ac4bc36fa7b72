Exec { path => '/usr/bin:/usr/sbin' }
file { '/etc/app': ensure => directory }
-> exec { 'path': command => 'echo PATH=/opt/app >>/etc/app/env' }
