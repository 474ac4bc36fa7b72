file { '/etc/app.conf': content => "port=80\n" }
