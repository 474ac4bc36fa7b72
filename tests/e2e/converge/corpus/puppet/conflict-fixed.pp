Exec { path => '/usr/bin:/usr/sbin' }
file { '/etc/colour': content => "blue\n", replace => false }
-> exec { 'green': command => 'echo green >/etc/colour', unless => 'grep -qx green /etc/colour' }
