class app (String $colour) {
  file { '/etc/app': ensure => directory, source => 'puppet:///modules/app', recurse => true, purge => true }
  file { '/etc/app/kept': content => "${colour} ${facts['os']['name']}\n" }
}
