Exec { path => '/usr/bin:/usr/sbin' }
file { '/etc/colour': content => "blue\n" }
exec { 'green': command => 'echo green >/etc/colour', unless => 'grep -qx green /etc/colour' }
