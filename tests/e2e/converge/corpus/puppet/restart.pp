Exec { path => '/usr/bin:/usr/sbin' }
class cache::config {
  exec { 'config': command => 'grep -qx -- "-c 99" /etc/memcached.conf || echo "-c 99" >>/etc/memcached.conf' }
}
include cache::config

package { 'memcached': }
-> Class['cache::config']
~> service { 'memcached': ensure => running }
