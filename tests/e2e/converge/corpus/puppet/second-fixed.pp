user { 'app': ensure => present }
# Puppet itself has this follow the user.
file { '/srv/app': ensure => directory, owner => 'app' }
