//go:build linux

package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These run the same lines in an interactive shell on a pseudo-terminal, with $RUN empty and with it taking a
// lock, and expect the same of both.

// A shell is a bash session.
type shell struct {
	*cluster
	dir      string
	terminal *os.File

	mu     sync.Mutex
	screen []byte // what has been printed, and not yet expected
}

func (c *cluster) shell(run string) *shell {
	s := &shell{cluster: c, dir: c.TempDir()}
	cmd := c.command("bash", "--norc", "--noprofile", "--noediting", "-i")
	cmd.Dir, cmd.Env = s.dir, append(cmd.Env, "RUN="+run, "PS1=", "HISTFILE=")
	var err error
	s.terminal, err = pty.Start(cmd)
	c.must(err)
	c.Cleanup(func() {
		_ = s.terminal.Close()
		_ = cmd.Wait()
	})
	go func() { _, _ = io.Copy(s, s.terminal) }()
	s.press("stty -echo; ulimit -c 0; echo begin$?\n")
	s.see("begin0")
	return s
}

func (s *shell) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.screen = append(s.screen, p...)
	return len(p), nil
}

func (s *shell) press(keys string) {
	_, err := s.terminal.WriteString(keys)
	s.must(err)
}

// see waits for the screen to match pattern, and returns its last group. All up to there is then forgotten.
func (s *shell) see(pattern string) (found string) {
	s.Helper()
	wanted := regexp.MustCompile(pattern)
	defer func() {
		if s.Failed() {
			s.Logf("the screen shows %q", s.screen)
		}
	}()
	testenv.Eventually(s, "the screen to show "+pattern, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		at := wanted.FindSubmatchIndex(s.screen)
		if at != nil {
			found, s.screen = string(s.screen[at[len(at)-2]:at[len(at)-1]]), s.screen[at[1]:]
		}
		return at != nil
	})
	return found
}

// ended checks the exit code of the last line, once the shell is back.
func (s *shell) ended(code int) {
	s.Helper()
	s.press("echo code=$?.\n")
	if got := s.see(`code=(\d+)\.`); got != strconv.Itoa(code) {
		s.Fatalf("the exit code is %s, want %d", got, code)
	}
}

func (s *shell) exists(name string) bool {
	_, err := os.Stat(filepath.Join(s.dir, name))
	return err == nil
}

// jobLine is a command that prints its pid, and works until it is ended.
const jobLine = `sh -c 'echo "ready $$."; exec sleep 600'`

// ready waits for jobLine, and returns its pid.
func (s *shell) ready() int {
	pid, err := strconv.Atoi(s.see(`ready (\d+)\.`))
	s.must(err)
	return pid
}

func (s *shell) gone(pid int) {
	s.Helper()
	testenv.Eventually(s, "the command to be gone", func() bool { return !alive(pid) })
}

// suspend starts a job, presses Ctrl-Z once it is ready, and returns its process ID.
func (s *shell) suspend(line string) int {
	s.Helper()
	s.press(line + "\n")
	pid := s.ready()
	s.press(ctrlZ)
	s.see("Stopped")
	return pid
}

func (s *shell) free() {
	s.Helper()
	if seen := s.inspect("pool"); seen.Holder != "" || len(seen.Waiters) > 0 {
		s.Fatalf("the Lease has the holder %q and the waiters %q", seen.Holder, seen.Waiters)
	}
}

func underLock(flags string) string { return os.Args[0] + " run " + flags + " pool --" }

const (
	ctrlC, ctrlZ, ctrlBackslash = "\x03", "\x1a", "\x1c"
	// asksTerminal asks for a password, whatever its standard input is.
	asksTerminal = `sh -c 'echo asking >/dev/tty; read -r word </dev/tty; echo "got $word $(cat)."'`
)

var sameWithAndWithout = map[string]func(s *shell){
	"streams are files": func(s *shell) {
		s.press(
			"echo rows >in; $RUN sh -c 'cat; echo oops >&2; exit 7' <in >out 2>err; " +
				"echo \"$? $(cat out) $(cat err).\"\n")
		s.see("7 rows oops.")
	},
	"streams are the terminal": func(s *shell) {
		s.press(
			`$RUN sh -c 'test -t 0 -a -t 1 -a -t 2 && set -- $(cat /proc/$$/stat) && ` +
				`test $5 = $8 && echo front; read -r a; exit $a'` + "\n")
		s.see("front")
		s.press("5\n")
		s.ended(5)
	},
	"input is a pipe, and it asks at the terminal": func(s *shell) {
		s.press("echo rows | $RUN " + asksTerminal + "\n")
		s.see("asking")
		s.press("secret\n")
		s.see("got secret rows.")
		s.ended(0)
	},
	"output is a pipe to a pager": func(s *shell) {
		s.press("$RUN " + asksTerminal +
			` </dev/null | { read -r line; echo "paging $line"; read -r key </dev/tty; echo "key $key."; }` + "\n")
		s.see("asking")
		s.press("secret\n")
		s.see("paging got secret")
		s.press("q\n")
		s.see("key q.")
		s.ended(0)
	},
	"the other end of each pipe has gone": func(s *shell) {
		s.press(": | $RUN sh -c 'cat; exec yes' 2>&1 | :; echo \"status ${PIPESTATUS[1]}.\"\n")
		s.see("status 141.")
	},
	"a script with no interpreter line": func(s *shell) {
		s.press("echo 'exit $1' >job; chmod +x job; $RUN ./job 9\n")
		s.ended(9)
	},
	"Ctrl-C": func(s *shell) {
		s.press("$RUN " + jobLine + "\n")
		s.ready()
		s.press(ctrlC)
		s.see(`\n`)
		s.ended(130)
	},
	"Ctrl-C comes once": func(s *shell) {
		s.press(
			`cat /dev/null | $RUN bash -c 'trap "n=\$((n+1))" INT; echo ready; until ((n)); ` +
				`do sleep .05; done; sleep .5; exit $n'` + "\n")
		s.see("ready")
		s.press(ctrlC)
		s.ended(1)
	},
	"Ctrl-backslash": func(s *shell) {
		s.press("$RUN " + jobLine + "\n")
		s.ready()
		s.press(ctrlBackslash)
		s.ended(131)
	},
	"Ctrl-C stops a script": func(s *shell) {
		for _, script := range []string{"bash", "sh"} {
			for _, asks := range []string{"", "stty -echo; "} {
				s.press(`echo '$RUN sh -c "` + asks + `echo ready; exec sleep 600"; touch next' >script; ` + script +
					" script\n")
				s.see("ready")
				s.press(ctrlC)
				s.ended(130)
				testenv.Eventually(s, "the release", func() bool { return s.inspect("pool").Holder == "" })
				if s.exists("next") {
					s.Fatalf("%s went on to the next line", script)
				}
			}
		}
	},
	"Ctrl-Z, bg and fg": func(s *shell) {
		pid := s.suspend("$RUN " + jobLine)
		s.ended(148)
		s.press("bg\n")
		testenv.Eventually(s, "the command to run", func() bool { return !stopped(pid) })
		s.press("echo fore$?; fg\n")
		s.see(`fore0(?s:.*)RUN`)
		time.Sleep(200 * time.Millisecond) // The shell prints the job before it hands over the terminal.
		s.press(ctrlC)
		s.ended(130)
	},
	"Ctrl-Z in a pipeline": func(s *shell) {
		pid := s.suspend("$RUN " + jobLine + " | cat")
		testenv.Eventually(s, "the command to stop", func() bool { return stopped(pid) })
		s.press("kill %1\n")
		s.gone(pid)
	},
	"it reads in the background": func(s *shell) {
		s.press("set -b; $RUN sh -c 'read -r a; exit $a' &\n")
		s.see("Stopped")
		s.press("fg\n")
		s.press("4\n")
		s.ended(4)
	},
	"nohup": func(s *shell) {
		s.press(`nohup $RUN sh -c 'echo ready >/dev/tty; until test -e go; do sleep .05; done' &` + "\n")
		s.see("ready")
		s.press("kill -HUP %1; sleep .3; touch go; wait $!\n")
		s.ended(0)
	},
	"a script's background command ignores Ctrl-C": func(s *shell) {
		s.press(`sh -c '$RUN sh -c "echo ready; until test -e go; do sleep .05; done; touch done" & wait'` + "\n")
		s.see("ready")
		s.press(ctrlC)
		s.ended(130)
		s.press("touch go\n")
		testenv.Eventually(s, "it to finish", func() bool { return s.exists("done") })
	},
	"each signal": func(s *shell) {
		for _, sig := range []syscall.Signal{
			syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGALRM,
		} {
			s.press("$RUN " + jobLine + " &\n")
			s.ready()
			s.press(fmt.Sprintf("kill -%d $!; wait $!\n", sig))
			s.ended(128 + int(sig))
			s.free()
		}
	},
	"it ignores SIGTERM": func(s *shell) {
		s.press(`$RUN sh -c 'trap "" TERM; echo ready; until test -e go; do sleep .05; done; exit 6' &` + "\n")
		s.see("ready")
		s.press("kill $!; sleep .3; touch go; wait $!\n")
		s.ended(6)
	},
	"the terminal hangs up": func(s *shell) {
		pid := s.suspend("$RUN " + jobLine)
		s.press("kill -HUP $$\n")
		s.gone(pid)
	},
}

func stopped(pid int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return strings.Contains(string(stat), ") T ")
}

func TestACommandBehavesTheSameWithRunAsWithout(t *testing.T) {
	t.Parallel()
	for name, script := range sameWithAndWithout {
		for how, run := range map[string]string{"without": "", "with": underLock("")} {
			t.Run(name+"/"+how, func(t *testing.T) {
				s := newCluster(t).shell(run)
				script(s)
				testenv.Eventually(t, "the Lease to be free", func() bool { return s.inspect("pool").Holder == "" })
			})
		}
	}
}

// A pager that asks for the terminal just as the command ends is stopped, and run may hear of the end first. Here
// the pager stops itself, so that run does not hear of it at all.
func TestAPagerThatWaitsForTheTerminalGoesOnWhenTheCommandEnds(t *testing.T) {
	s := newCluster(t).shell(underLock(""))
	s.press(`$RUN sh -c 'stty -echo; echo; until test -e go; do sleep .05; done' | ` +
		`sh -c 'read -r _; echo "ready $$."; kill -TTIN $$; echo "paging $$."'` + "\n")
	pager := s.ready()
	testenv.Eventually(t, "the pager to stop", func() bool { return stopped(pager) })
	s.must(os.WriteFile(filepath.Join(s.dir, "go"), nil, 0o600))
	s.see(`paging \d+`)
	s.ended(0)
}

func TestTheLockIsHeldUntilTheWholeGroupHasGone(t *testing.T) {
	s := newCluster(t).shell(underLock(""))
	s.press(
		`echo 'trap "echo flushing; until test -e go; do sleep .05; done; exit" TERM; echo ready; ` +
			`while :; do sleep .05; done' >child` + "\n")
	s.press("$RUN sh -c 'sh child; true' &\n")
	s.see("ready")
	s.press("kill $!\n")
	s.see("flushing")
	time.Sleep(300 * time.Millisecond)
	s.expect(124, "run --timeout 0 pool -- true")
	s.press("touch go; wait $!\n")
	s.ended(143)
	s.free()
}

func TestACommandThatIsSuspendedPastItsLockDoesNotResume(t *testing.T) {
	s := newCluster(t).shell(underLock("--ttl 6s"))
	s.press(`$RUN sh -c 'trap "touch resumed" CONT; echo ready; while :; do sleep .05; done'` + "\n")
	s.see("ready")
	s.press(ctrlZ)
	s.see("Stopped")
	s.expect(0, "run pool -- true", "took over")
	s.press("fg\n")
	s.see("lock lost")
	s.ended(123)
	if s.exists("resumed") {
		t.Fatal("the command ran without the lock")
	}
}

func TestASignalAtEachStageLeavesTheLeaseFree(t *testing.T) {
	t.Parallel()
	for _, sig := range []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM} {
		t.Run(sig.String(), func(t *testing.T) {
			s := newCluster(t).shell("")
			proxy := testenv.StartProxy(t, s.plane.Env.ControlPlane.APIServer.HostPort())
			s.reach("https://" + proxy.Address)

			s.claim("pool", "other")
			waiting := s.start("run pool -- echo ran")
			waiting.until("held by \"other\"\n")
			s.must(waiting.cmd.Process.Signal(sig))
			waiting.ends(128+int(sig), "^$")
			s.must(s.locks.Unclaim(t.Context(), types.NamespacedName{Name: "pool"}, "other"))
			testenv.Eventually(t, "it to have left", func() bool { return len(s.inspect("pool").Waiters) == 0 })

			suspended := s.start("run pool -- sh -c", "ulimit -c 0; echo $$; kill -STOP $$")
			pid, err := strconv.Atoi(strings.TrimSpace(suspended.until("\n")))
			s.must(err)
			testenv.Eventually(t, "it to stop", func() bool { return stopped(pid) })
			s.must(suspended.cmd.Process.Signal(sig))
			suspended.ends(128 + int(sig))
			s.free()

			releasing := s.start("run pool -- sh -c", "echo $$; read -r _; exit 3")
			pid, err = strconv.Atoi(strings.TrimSpace(releasing.until("\n")))
			s.must(err)
			proxy.Gate.Lock()
			fmt.Fprintln(releasing.input)
			s.gone(pid)
			s.must(releasing.cmd.Process.Signal(sig))
			proxy.Gate.Unlock()
			releasing.ends(3)
			s.free()

			s.logInWith("echo logging in >&2; exec sleep 2 2>&-")
			connecting := s.start("run pool -- echo ran")
			connecting.until("logging in\n")
			s.must(connecting.cmd.Process.Signal(sig))
			connecting.ends(128+int(sig), "^$")
		})
	}
}

func TestAMessageToAClosedPipeDoesNotEndRun(t *testing.T) {
	s := newCluster(t).shell(underLock(""))
	s.claim("pool", "other")
	s.press("$RUN touch ran 2>&1 | :\n")
	testenv.Eventually(t, "it to wait", func() bool { return len(s.inspect("pool").Waiters) == 1 })
	time.Sleep(time.Second) // It says whom it waits for.
	s.must(s.locks.Unclaim(t.Context(), types.NamespacedName{Name: "pool"}, "other"))
	testenv.Eventually(t, "it to run and release", func() bool {
		return s.exists("ran") && s.inspect("pool").Holder == ""
	})
}
