package release

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/leaselock/leaselock"
	// home is where the overlay puts the last release.
	home = "internal/testing/release/last"
)

// Relaunch returns at once if Last is set. Otherwise it builds the program or test in the working directory
// again, with the last release in it, runs that with the same arguments, and exits as it does.
func Relaunch() {
	if Last != nil {
		return
	}
	err := relaunch(context.Background())
	if exit := (*exec.ExitError)(nil); errors.As(err, &exit) {
		os.Exit(max(exit.ExitCode(), 1))
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "run beside commit %s, which needs a git clone with its history: %v\n", Commit, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func relaunch(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "leaselock-release-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	overlay, err := writeOverlay(ctx, dir)
	if err != nil {
		return err
	}
	program, build := filepath.Join(dir, "program"), []string{"build"}
	if testing.Testing() {
		build = []string{"test", "-c", "-vet=off"}
	}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		build = append(build, "-race")
	}
	if _, err := output(ctx, "go", append(build, "-overlay", overlay, "-o", program, ".")...); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd.Run()
}

func output(ctx context.Context, name string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %s: %s", name, args[0], err.Error(), &stderr)
	}
	return out, nil
}

// writeOverlay fills dir with the last release under its new import path, and returns the overlay's file.
func writeOverlay(ctx context.Context, dir string) (string, error) {
	out, err := output(ctx, "go", "list", "-f", "{{.Dir}}", module)
	if err != nil {
		return "", err
	}
	root := strings.TrimSpace(string(out))
	archive, err := output(ctx, "git", "-C", root, "archive", "--format=zip", Commit, ":(glob)*.go", "internal/record", "internal/store")
	if err != nil {
		return "", err
	}
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return "", err
	}
	present, err := os.ReadFile(filepath.Join(root, "internal/testing/release/present.go"))
	if err != nil {
		return "", err
	}
	sources := map[string]string{
		"internal/testing/release/last.go": strings.ReplaceAll(string(present), "Present", "last") + "\nfunc init() { Last = last }\n",
	}
	for _, file := range files.File {
		if strings.HasSuffix(file.Name, ".go") && !strings.HasSuffix(file.Name, "_test.go") {
			text, err := fs.ReadFile(files, file.Name)
			if err != nil {
				return "", err
			}
			sources[home+"/"+file.Name] = string(text)
		}
	}

	overlay := struct{ Replace map[string]string }{map[string]string{}}
	for name, text := range sources {
		file := filepath.Join(dir, strings.ReplaceAll(name, "/", "_"))
		if err := os.WriteFile(file, []byte(strings.ReplaceAll(text, `"`+module, `"`+module+"/"+home)), 0o600); err != nil {
			return "", err
		}
		overlay.Replace[filepath.Join(root, name)] = file
	}
	text, err := json.Marshal(overlay)
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "overlay.json")
	return path, os.WriteFile(path, text, 0o600)
}
