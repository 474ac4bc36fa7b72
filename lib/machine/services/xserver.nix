# `services.xserver`, which runs an X session with a window manager on the machine's screen.
{
  config,
  lib,
  options,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../../modules/option-helpers.nix)
    boolOption
    linesOption
    needsSystemd
    nullableOption
    option
    ;
  cfg = config.services.xserver;

  inherit (config.services.displayManager.autoLogin) user;
  enabledManagers = lib.filter (name: cfg.windowManager.${name}.enable) [
    "openbox"
    "icewm"
  ];
  windowManager = lib.head (enabledManagers ++ [ "icewm" ]);
in
{
  options.services = {
    xserver = {
      enable = boolOption false "Whether to run an X session on the display `:0`, as the unit `display-manager`. Every user may connect to the display.";
      windowManager.icewm.enable = boolOption false "Whether to use IceWM as the window manager. IceWM is also used if no window manager is enabled.";
      windowManager.openbox.enable = boolOption false "Whether to use Openbox as the window manager.";
      displayManager.sessionCommands = linesOption "Bash commands that the X session runs once its window manager has started. End a command with `&` if its program keeps running.";
      xkb.layout =
        option types.str "us"
          "The keyboard layout of the X session. The test script's method `send_chars` assumes the layout `us`.";
      extraConfig = linesOption "Additional lines for xorg.conf(5).";
    };
    displayManager.autoLogin = {
      enable = boolOption true "This option has no effect, because the X session always starts without a login screen.";
      user = nullableOption types.str "The user who runs the X session. The default is root.";
    };
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.xserver" options.services.xserver.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      virtualisation.graphics = lib.mkDefault true;
      environment.variables.DISPLAY = lib.mkDefault ":0";
      environment.systemPackages = [
        pkgs.${windowManager}
      ]
      ++ (with pkgs; [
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
          "${windowManager} &"
          "until xprop -root _NET_SUPPORTING_WM_CHECK | grep -q 0x; do sleep 0.1; done"
          cfg.displayManager.sessionCommands
          "touch /run/display-manager/ready"
          "wait"
        ];
      };
      systemd.services.display-manager = {
        description = "The X session";
        # If a package has a unit of the same name, this unit replaces it instead of extending it.
        replacesPackaged = true;
        wantedBy = [ "multi-user.target" ];
        after = [
          "systemd-user-sessions.service"
          "systemd-udev-trigger.service"
        ];
        # X finds only the input devices that udev has already processed.
        preStart = "udevadm settle";
        # The flags turn off screen blanking and key repeat. A slow VM would otherwise repeat typed keys.
        script = "exec xinit /usr/sbin/runuser --login ${
          lib.escapeShellArg (if user == null then "root" else user)
        } --command /etc/X11/store-session -- /usr/lib/xorg/Xorg :0 vt7 -ac -noreset -s 0 -dpms -r";
        postStart = "until [ -e /run/display-manager/ready ]; do kill -0 $MAINPID; sleep 0.1; done";
        serviceConfig = {
          RuntimeDirectory = "display-manager";
          RuntimeDirectoryMode = "1777";
          TimeoutStartSec = 600;
          TimeoutStopSec = 5;
        };
      };
    })
  ];
}
