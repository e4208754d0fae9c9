# Installs the agent's package on the hosts of the group byoh_hosts, and enrolls them. Keep it beside the packages.
#
#   ansible-playbook -i inventory.yaml enroll-hosts.yaml -e byoh_bootstrap_kubeconfig=$PWD/bootstrap.conf
#
# For each host or group, the inventory may set byoh_labels (a map) and byoh_flags (a list).
- name: Enroll hosts with Cluster API
  hosts: byoh_hosts
  become: true
  vars:
    byoh_version: "@VERSION@"
    byoh_arch: "{{ {'x86_64': 'amd64', 'aarch64': 'arm64'}[ansible_facts.architecture] }}"
    byoh_is_deb: "{{ ansible_facts.pkg_mgr == 'apt' }}"
    byoh_deb: byoh-hostagent_{{ byoh_version }}_{{ byoh_arch }}.deb
    byoh_rpm: byoh-hostagent-{{ byoh_version }}-1.{{ ansible_facts.architecture }}.rpm
    byoh_package: "{{ byoh_deb if byoh_is_deb | bool else byoh_rpm }}"
    byoh_label_flag: "--label={{ byoh_labels | default({}) | dictsort | map('join', '=') | join(',') }}"
  tasks:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ byoh_package }}"
        dest: /var/cache/{{ byoh_package }}
        mode: "0644"

    - name: Install the deb
      ansible.builtin.apt:
        deb: /var/cache/{{ byoh_package }}
      when: byoh_is_deb | bool

    - name: Install the rpm, which is not signed
      ansible.builtin.package:
        name: /var/cache/{{ byoh_package }}
        state: present
        disable_gpg_check: true
      when: not byoh_is_deb | bool

    # The token is among this task's arguments, so nothing of it is logged, and the next task reports a failure.
    - name: Enroll
      ansible.builtin.command:
        argv: "{{ ['byoh-hostagent', 'enroll', '--bootstrap-kubeconfig=-', byoh_label_flag] + byoh_flags | default([]) }}"
        stdin: "{{ lookup('ansible.builtin.file', byoh_bootstrap_kubeconfig) }}"
      register: byoh_enrollment
      changed_when: byoh_enrollment.stdout is match('changed:')
      failed_when: false
      no_log: true

    - name: Say why it failed
      ansible.builtin.fail:
        msg: "{{ byoh_enrollment.stderr or byoh_enrollment.msg }}"
      when: byoh_enrollment.rc != 0
