package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"

	"go.yaml.in/yaml/v3"
)

// A format is the value of -o. The empty one is text.
type format string

const (
	asJSON format = "json"
	asYAML format = "yaml"
	asName format = "name"
)

var formats = []string{string(asJSON), string(asYAML), string(asName)}

func (f format) check() error {
	if f != "" && !slices.Contains(formats, string(f)) {
		return usageError("there is no output format %q: use -o json, -o yaml or -o name", f)
	}
	return nil
}

func (f format) structured() bool { return f == asJSON || f == asYAML }

// report prints the outcome of a command on one Lease. As text, that is the Lease's name and then what happened.
func (in *invocation) report(l lease, happened string) error {
	switch {
	case in.output.structured():
		return printStructured(in.output, l)
	case in.output == asName:
		return printNames(l)
	}
	return printLine("%s/%s %s", l.Namespace, l.Name, happened)
}

func printLine(format string, args ...any) error {
	_, err := fmt.Println(printable(fmt.Sprintf(format, args...)))
	return err
}

func printNames(leases ...lease) error {
	for _, l := range leases {
		if err := printLine("lease.coordination.k8s.io/%s", l.Name); err != nil {
			return err
		}
	}
	return nil
}

// printable escapes all that could move a terminal's cursor, or change what it shows. Holders' names and
// reasons are other people's text.
func printable(text string) string {
	return escaped(text, func(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") })
}

func escaped(text string, escape func(rune) string) string {
	var out strings.Builder
	for _, r := range text { // Broken UTF-8 becomes U+FFFD.
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(escape(r))
		}
	}
	return out.String()
}

func printTable(to io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(to, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// printStructured prints JSON or YAML. It also escapes the control characters that those allow.
func printStructured[T leaseList | lease | pruned | version](f format, value T) error {
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	text := escaped(string(encoded), jsonEscape) + "\n"
	if f == asYAML {
		if text, err = toYAML(string(encoded)); err != nil {
			return err
		}
	}
	_, err = fmt.Print(text)
	return err
}

func jsonEscape(r rune) (escape string) {
	if r == '\n' {
		return "\n" // Within a string it has been escaped already.
	}
	for _, unit := range utf16.AppendRune(nil, r) {
		escape += fmt.Sprintf(`\u%04x`, unit)
	}
	return escape
}

func yamlEscape(r rune) string {
	if r == '\n' {
		return "\n"
	}
	return fmt.Sprintf(`\U%08x`, r)
}

// toYAML restyles JSON, which is YAML already.
func toYAML(text string) (string, error) {
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(escaped(text, yamlEscape)), &document); err != nil {
		return "", err
	}
	var out strings.Builder
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	err := cmp.Or(unquote(&document), encoder.Encode(&document), encoder.Close())
	return escaped(out.String(), yamlEscape), err
}

// unquote gives a node the usual style of YAML. Text that needs escapes keeps its double quotes.
func unquote(node *yaml.Node) (err error) {
	if node.Kind == yaml.ScalarNode {
		if node.Tag == "!!str" && printable(node.Value) == node.Value {
			return node.Encode(node.Value)
		}
		return nil
	}
	node.Style = 0
	for _, child := range node.Content {
		err = cmp.Or(err, unquote(child))
	}
	return err
}
