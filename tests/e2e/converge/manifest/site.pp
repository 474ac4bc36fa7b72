include app

Exec { path => '/usr/bin' }
Class['app']
~> exec { 'reload': command => 'cat /etc/app/kept /etc/app/copied >>/reloaded', refreshonly => true }
-> exec { 'check': command => 'false', unless => 'test "$(xargs </reloaded)" = "blue Debian copied"' }
