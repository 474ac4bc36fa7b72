# An X session on the machine's screen.
{ config, lib, options, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ../common.nix) flag lines needsSystemd option optional;
  cfg = config.services.xserver;

  inherit (config.services.displayManager.autoLogin) user;
  managers = lib.filter (name: cfg.windowManager.${name}.enable) [ "openbox" "icewm" ];
  manager = lib.head (managers ++ [ "icewm" ]);
in
{
  options.services = {
    xserver = {
      enable = flag false "Whether to run X on `:0`, with a session, as the unit `display-manager`. Every user may connect.";
      windowManager.icewm.enable = flag false "Whether IceWM is the window manager, which it is unless another is.";
      windowManager.openbox.enable = flag false "Whether Openbox is.";
      displayManager.sessionCommands = lines "Bash that the session runs once it has its window manager. Put a `&` after a program.";
      xkb.layout = option types.str "us" "The layout of the keyboard. `send_chars` assumes this default.";
      extraConfig = lines "For xorg.conf(5).";
    };
    displayManager.autoLogin = {
      enable = flag true "There is no login screen, so this changes nothing.";
      user = optional types.str "Whose session it is. By default, root's.";
    };
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.xserver" options.services.xserver.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      virtualisation.graphics = lib.mkDefault true;
      environment.variables.DISPLAY = lib.mkDefault ":0";
      environment.systemPackages = [ pkgs.${manager} ] ++ (with pkgs; [
        fonts-dejavu-core
        x11-utils
        xinit
        xserver-xorg-core
        xserver-xorg-input-evdev
        xterm
      ]);
      environment.etc = {
        "X11/xorg.conf.d/90-store.conf".text = lib.concatLines [
          "Section \"Device\"\nIdentifier \"screen\"\nDriver \"modesetting\"\nOption \"AccelMethod\" \"none\"\nEndSection"
          "Section \"InputClass\"\nIdentifier \"keys\"\nOption \"XkbLayout\" \"${cfg.xkb.layout}\"\nEndSection"
          cfg.extraConfig
        ];
        "X11/store-session".mode = "0755";
        "X11/store-session".text = lib.concatLines [
          "#!/bin/bash -l"
          "export DISPLAY=:0"
          "${manager} &"
          "until xprop -root _NET_SUPPORTING_WM_CHECK | grep -q 0x; do sleep 0.1; done"
          cfg.displayManager.sessionCommands
          "touch /run/display-manager/ready"
          "wait"
        ];
      };
      systemd.services.display-manager = {
        description = "The X session";
        replacesPackaged = true;
        wantedBy = [ "multi-user.target" ];
        after = [ "systemd-user-sessions.service" "systemd-udev-trigger.service" ];
        # X takes only the input devices that udev has dealt with.
        preStart = "udevadm settle";
        # It blanks no screen, and repeats no key that a slow guest takes for held.
        script = "exec xinit /usr/sbin/runuser --login ${lib.escapeShellArg (if user == null then "root" else user)} --command /etc/X11/store-session -- /usr/lib/xorg/Xorg :0 vt7 -ac -noreset -s 0 -dpms -r";
        postStart = "until [ -e /run/display-manager/ready ]; do kill -0 $MAINPID; sleep 0.1; done";
        serviceConfig = { RuntimeDirectory = "display-manager"; RuntimeDirectoryMode = "1777"; TimeoutStartSec = 600; TimeoutStopSec = 5; };
      };
    })
  ];
}
